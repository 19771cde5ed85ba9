"""Turns a Loop or a Scan into a *fused node*, and back.

A fused node is an EPContext node, which ONNX Runtime (ORT) hands to our provider. It holds a
*context*: the loop as an ONNX model of its own, and any machine code that was compiled for it.

    wrap        decides which loops to fuse, and replaces them
    extract     copies one loop into a model of its own
    producers   finds the nodes before a loop that should go with it; `consumers` those after it
    stored      encodes and decodes a context
    switch      keeps the plain loop beside a fused node, for the shapes that do not fuse
    unwrap      puts the plain loop back
    sizing      predicts the shapes that each fused node will be given
"""
