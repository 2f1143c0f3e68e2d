"""`Weights` and `Formula`: selections and operators."""
