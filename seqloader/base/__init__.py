"""What every package needs: arguments, messages, random generators and the system."""
