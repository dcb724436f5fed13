"""Reader and writer for Keras 1, 2 and 3.

A source with a configuration is parsed into a layer tree (`tree`), whose recurrent layers are grouped into entries
(`stacks`). Without a configuration, cells are detected by tensor name, and the caller supplies the missing options.
"""

# The members of a .keras archive
WEIGHTS_FILENAME, CONFIG_FILENAME, METADATA_FILENAME = "model.weights.h5", "config.json", "metadata.json"
