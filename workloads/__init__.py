"""What is sent: requests and replies, the streaming client, dialects and workloads."""
