"""TrainingJob and its launchers."""
