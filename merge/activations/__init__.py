"""GCWM whose geometry is the second moments of activations: the method `gcwm-activations`."""
