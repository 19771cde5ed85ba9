"""Transformer decoders at real sizes, beside stock ORT: python -m bench.decoders"""
