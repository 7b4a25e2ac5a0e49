"""Faulty ports of stock transformers. A language model wrote the faults without sight of the catalogue of causes."""
