# MovieLens ratings, with each movie's title and genres. Which movies will a user rate next?
# Link the folder that holds movielens_small/ as `data` beside this file, and run:
#   graphshard partition movielens.yaml --edge-split 0.8,0.1,0.1 --split-by source-time --parts 2 --out parts/
nodes:
  user: {file: data/movielens_small/nodes_user.csv}
  movie: {file: data/movielens_small/nodes_movie.csv, encode: auto}
edges:
  rates:
    file: data/movielens_small/edges_user__rates__movie.csv.gz
    from: user
    to: movie
    time: timestamp
    reverse: true
