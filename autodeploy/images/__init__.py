"""Pictures in requests: from what a user gives to the graph's inputs. model/vision/ has the model's side."""
