"""The messages between a sender and a receiver, and the loop in which a sender waits for them."""
