# Who writes to whom next? On the parts of college_msg.yaml:
#   graphshard train parts/ --out run/ --config college_msg_link.yaml --local-hosts 2
task: link
sampling: latest
fanout: [3, 3]
featureless: degree
decoder: directed
hidden: 32
dropout: 0
negatives: 2
batch_size: 256
metric: average_precision
epochs: 4
