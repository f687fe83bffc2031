"""Greedy, beam, lattice and Viterbi search, and the scorers for shallow fusion and contextual biasing."""
