# GraphSAGE on ogbn-papers100M as OGB ships it, whose labels are floats of shape (N, 1) and mostly NaN:
#   graphshard partition ogbn_papers100M/ --undirected --parts 16 --out parts/
#   graphshard train parts/ --out run/ --config papers100m.yaml
# Add --inductive to train only on the edges among training nodes.
model: sage
fanout: [15, 10, 5]
hidden: 256
batch_size: 1000
epochs: 30
patience: 3
checkpoint_every: 200
