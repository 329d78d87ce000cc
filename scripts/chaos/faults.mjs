/** Each function injects a fault into a cluster node, and returns a function that reverts the fault. */
let partitionCount = 0;

export const FAULTS = {
  kill(cluster, node) {
    cluster.killNode(node);
    return () => cluster.startNode(node);
  },

  pause(_cluster, { host }) {
    host.sendSignal('SIGSTOP');
    return () => host.sendSignal('SIGCONT');
  },

  disconnect(_cluster, { host }) {
    host.setConnected(false);
    return () => host.setConnected(true);
  },

  /** Partitions `host` from the other nodes. It can still send requests to PostgreSQL, S3 and the limited service. */
  partition(cluster, { host }) {
    const metric = ++partitionCount;
    const otherHosts = cluster.nodes.map((node) => node.host).filter((other) => other !== host);
    const restoreCallbacks = otherHosts.flatMap((other) => [
      host.dropPackets(other, metric),
      other.dropPackets(host, metric),
    ]);
    return () => {
      for (const restoreRoute of restoreCallbacks) restoreRoute();
    };
  },
};
