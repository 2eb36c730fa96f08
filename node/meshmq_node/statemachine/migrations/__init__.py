"""What is needed only for the data and the nodes of earlier versions: one module for each."""
