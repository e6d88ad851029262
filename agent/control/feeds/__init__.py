"""What the server offers to load balancers and autoscalers."""
