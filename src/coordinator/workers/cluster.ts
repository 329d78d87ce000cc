/** The provider of a run's workers: the current thread, local processes, or a server's agents. */

import type { Envelope, SendEnvelope } from '../../base/async/rpc-endpoint.ts';
import type { Capacity } from '../../base/memory.ts';

export interface WorkerLink {
  send: SendEnvelope;
  /** Resolves once the worker has terminated. With `isReusable`, it may instead be retained for a later run. */
  kill(isReusable?: boolean): Promise<void>;
}

export interface WorkerListener {
  onMessage(envelope: Envelope): void;
  /** `exitDescription` is a verb phrase that follows "Worker N" in the error message. */
  onExit(exitDescription: string): void;
}

/** Runs one worker for a run, and a replacement if that worker dies. */
export interface Host {
  /** `id` and `name` are set only for a server's agents. */
  readonly id?: string;
  readonly name?: string;
  readonly capacity: Capacity;
  /** True if the host may be another machine, with its own clock and file system. */
  readonly isRemote?: boolean;
  /** The address that the exchange listens on. Defaults to loopback. */
  readonly address?: string;
  start(listener: WorkerListener): WorkerLink;
}

export interface Cluster {
  /** The worker shares the coordinator's thread, so it has one executor and cannot be lost. */
  isInThread: boolean;
  /** Returns the hosts that currently accept work. */
  listHosts(): Host[];
  /** Defined if the set of hosts can change. Returns a function that unsubscribes `onChange`. */
  watchHosts?(onChange: () => void): () => void;
}

/** The time after lease expiry at which an unresponsive worker is assumed to have terminated itself. */
export const LEASE_MARGIN_MS = 500;
