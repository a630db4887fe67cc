"""What a fault depends on, with exposure as the denominator."""
