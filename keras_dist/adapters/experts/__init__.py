"""Our mixture-of-experts layer, and adapters for KerasHub's."""
