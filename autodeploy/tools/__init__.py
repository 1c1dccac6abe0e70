"""What the commands that check, measure and explain a deployment do."""
