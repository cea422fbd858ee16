"""What Ray Serve runs: Target and Drafter replicas, and the Autotuner."""
