"""Made-up boots, records and servers whose truth is known, to measure error rates with."""
