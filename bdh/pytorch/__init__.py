"""BDH in PyTorch. These files are copied into an export, so they import nothing of bdh."""
