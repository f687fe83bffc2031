"""Transducer, CTC and consistency losses, and the forward-backward kernels that compute them."""
