"""Room in a graph for the adapters that requests bring. autodeploy/lora/ fills it."""
