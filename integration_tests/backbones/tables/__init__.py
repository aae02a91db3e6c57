"""The arguments of a tiny version of each KerasHub backbone, by modality."""
