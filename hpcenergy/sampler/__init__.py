"""What runs on each node beside the job."""
