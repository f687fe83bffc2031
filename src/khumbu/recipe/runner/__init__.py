"""Invoking, submitting and monitoring recipe runs."""
