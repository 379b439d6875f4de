"""What programs read to learn which chip they run on."""

# Programs compare this with the names of Ascend chips, to pick tile sizes.
npuarch = "JAX"
