# R-GCN with DistMult on a knowledge graph, ranked by filtered MRR:
#   graphshard train parts/ --out run/ --config rgcn_link.yaml
task: link
model: rgcn
decoder: distmult
fanout: [all]
hidden: 64
bases: 8
negatives: 32
batch_size: 256
lr: 0.01
weight_decay: 0.001
epochs: 16
