"""The two CPU back ends: a one-block Pallas call that XLA compiles, and native loops."""
