"""What tests share: the harness, recipes, and setups on the test bed."""
