name: graph
