# Run the checkpoint as it is stored.
name: source
formats: {}
