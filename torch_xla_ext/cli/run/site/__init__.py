"""A folder that `xlax run` puts first on PYTHONPATH. It must hold nothing but `sitecustomize`."""
