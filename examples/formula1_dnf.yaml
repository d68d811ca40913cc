# Will a driver fail to finish a race in the next 30 days? On the parts of formula1.yaml:
#   graphshard train parts/ --out run/ --config formula1_dnf.yaml --local-hosts 2
labels: data/formula1/labels_dnf.csv.gz
sampling: latest
fanout: [10, 3]
hidden: 32
dropout: 0.1
weight_decay: 0.001
batch_size: 128
metric: roc_auc
epochs: 5
