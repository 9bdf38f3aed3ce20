//! A cluster in network namespaces, set up by the deployment page's own commands.
