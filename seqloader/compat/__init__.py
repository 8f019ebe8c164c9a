"""What depends on the insides of other libraries, or on what earlier releases stored."""
