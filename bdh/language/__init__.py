"""Language models: the model, text, training, sampling and weight exchange."""
