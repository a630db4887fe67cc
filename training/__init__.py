"""Makes the bundled checkpoint from generated text. Not shipped."""
