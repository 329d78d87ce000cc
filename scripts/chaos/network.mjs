/** Each simulated host is a network namespace with a veth pair to one bridge. Services listen on the bridge. */
import { execFileSync, spawn } from 'node:child_process';
import { findProgram } from '../services.mjs';

export const SERVICES_ADDRESS = '10.77.0.1';
/** An unassigned gateway address. Packets routed to it are dropped silently, as in a real network partition. */
const BLACKHOLE_ADDRESS = '10.77.0.254';
const IP_PROGRAM = findProgram('ip', 'apt-get install iproute2');

const runIp = (args) => execFileSync(IP_PROGRAM, args.split(' '), { encoding: 'utf8' });

export function createNetwork() {
  runIp('link set lo up');
  // Pins the bridge's MAC address. Otherwise it changes with the ports, and disconnecting one host affects all.
  runIp('link add hub address 02:00:00:00:00:01 type bridge');
  runIp(`address add ${SERVICES_ADDRESS}/16 dev hub`);
  runIp('link set hub up');
}

export class Host {
  constructor(subnet, number) {
    this.id = `host${subnet}-${number}`;
    this.address = `10.77.${subnet}.${number}`;
    runIp(`netns add ${this.id}`);
    runIp(`link add ${this.id} type veth peer name eth0 netns ${this.id}`);
    runIp(`link set ${this.id} master hub up`);
    this.#runIp(`address add ${this.address}/16 dev eth0`);
    this.#runIp('link set eth0 up');
    this.#runIp('link set lo up');
    this.#runIp(`neighbour add ${BLACKHOLE_ADDRESS} lladdr 02:00:00:00:00:02 dev eth0`);
  }

  #runIp = (args) => runIp(`-netns ${this.id} ${args}`);

  /** Runs `command` under a distinct host name, so that a standby cannot detect the leader's exit by its PID. */
  spawn(command, options) {
    const commandWithHostname = ['unshare', '--uts', 'sh', '-c', 'hostname "$0" && exec "$@"', this.id, ...command];
    this.lastChild = spawn('nsenter', [`--net=/run/netns/${this.id}`, ...commandWithHostname], options);
    return this.lastChild;
  }

  /** Sends `signalName` to every process on this host, including processes forked during the iteration. */
  sendSignal(signalName) {
    // `lastChild` may not have entered the namespace yet.
    this.lastChild?.kill(signalName);
    const signalled = new Set();
    for (;;) {
      const pids = (runIp(`netns pids ${this.id}`).match(/\d+/g) ?? []).filter((pid) => !signalled.has(pid));
      if (pids.length === 0) return;
      for (const pid of pids) {
        signalled.add(pid);
        try {
          process.kill(Number(pid), signalName);
        } catch (error) {
          if (error.code !== 'ESRCH') throw error;
        }
      }
    }
  }

  setConnected(isConnected) {
    runIp(`link set ${this.id} ${isConnected ? 'master hub' : 'nomaster'}`);
  }

  /** Drops the packets from this host to `otherHost`. Returns a function that restores the route. */
  dropPackets(otherHost, metric) {
    const route = `${otherHost.address}/32 via ${BLACKHOLE_ADDRESS} metric ${metric}`;
    this.#runIp(`route add ${route}`);
    return () => this.#runIp(`route delete ${route}`);
  }
}
