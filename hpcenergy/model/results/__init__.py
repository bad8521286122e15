"""The shape of every result. Each is a plain dict, which is also the JSON that a command prints."""

#: Rises only if a key changes its meaning. New keys leave it as it is.
SCHEMA = 1
