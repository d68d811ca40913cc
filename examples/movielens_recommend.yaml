# Ten movies for each user. On the parts of movielens.yaml:
#   graphshard train parts/ --out run/ --config movielens_recommend.yaml --local-hosts 2
task: link
model: gcn
fanout: [all]
hidden: 64
dropout: 0
lr: 0.01
weight_decay: 0.001
negatives: 32
batch_size: 1024
metric: recall@10
epochs: 5
