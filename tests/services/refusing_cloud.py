"""A cloud, for Ray's autoscaler, that starts no machine."""

from ray.autoscaler.node_provider import NodeProvider


class RefusingCloud(NodeProvider):
    def non_terminated_nodes(self, tag_filters):
        return ["head"]

    def node_tags(self, node_id):
        return {"ray-node-type": "head", "ray-user-node-type": "head"}

    def is_running(self, node_id):
        return True

    def create_node(self, node_config, tags, count):
        raise PermissionError("not authorized to perform iam:PassRole")
