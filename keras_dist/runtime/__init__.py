"""What a running process needs beside the model: scoped state, signals, messages and files."""
