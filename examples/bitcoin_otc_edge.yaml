# Will a rating be negative? On the parts of bitcoin_otc.yaml:
#   graphshard train parts/ --out run/ --config bitcoin_otc_edge.yaml --local-hosts 2
task: edge
sampling: latest
fanout: [5]
featureless: degree
hidden: 32
dropout: 0.1
lr: 0.003
batch_size: 256
metric: roc_auc
epochs: 4
