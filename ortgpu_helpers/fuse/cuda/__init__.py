"""The GPU back end. It takes a lowered loop, and gives CUDA kernels with estimates of their time.

Each of the `schedules` is one way to share the loop among a GPU's threads. They are built from the
same parts, which use these terms:

- A *row* is a part of the loop that exchanges no values with the rest, such as one item of a batch.
- A *thread group* is the threads that run some statements together: one thread, or one block.
- A *phase* is some statements that a thread group runs with no barrier between them.
- A *tile* is the elements of a statement that one thread, or one block, takes at a time.
- In each *pass* of a phase, every thread takes one tile.
- A *pack* is a small array in registers that holds one tile of a buffer.
- A *stage* is some statements of a grid that are cut into *tasks*, each for one block.
- *Scratch* is global memory for the temporaries of one launch.

docs/gpu-back-end.md has a map of the modules.
"""
