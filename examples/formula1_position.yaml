# A driver's mean finishing position in the next 60 days. On the parts of formula1.yaml:
#   graphshard train parts/ --out run/ --config formula1_position.yaml --local-hosts 2
labels: data/formula1/labels_position.csv.gz
sampling: latest
fanout: [10]
hidden: 32
dropout: 0.1
batch_size: 128
metric: mae
epochs: 4
