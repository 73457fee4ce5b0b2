"""What the demo and the cluster tests share. It talks only to a KUBECONFIG."""
