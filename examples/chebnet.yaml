# A five-layer ChebNet of order 3 with early stopping:
#   graphshard train parts/ --out run/ --config chebnet.yaml
model: cheb
order: 3
# Each layer spans two hops, and every hop multiplies the batch, so the outer ones take one neighbour.
fanout: [3, 2, 1, 1, 1, 1, 1, 1, 1, 1]
hidden: 32
dropout: 0.1
lr: 0.003
batch_size: 256
epochs: 100
patience: 5
