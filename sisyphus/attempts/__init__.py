"""The attempt protocol: intent, claim and verdict, and what follows from them."""
