/** The calls between a worker's main thread and its executors. */

import type { Envelope } from '../base/async/rpc-endpoint.ts';
import type { Frame } from '../page/frame.ts';
import type { InputEvent } from '../runtime/exchange-input.ts';
import type { WatchEvent } from './watchdog.ts';

/** Identifies one task's endpoint of an edge. */
export interface EdgePort {
  executionId: string;
  edge: number;
  task: number;
}

export interface HostCalls {
  forwardToCoordinator(envelope: Envelope): void;
  enqueueFrame(port: EdgePort, frame: Frame, target: number): void;
  acknowledgeBytes(port: EdgePort, bytes: number): void;
  releaseInput(port: EdgePort): void;
  watchCall(event: WatchEvent): void;
}

export interface HostEvents {
  onCoordinatorMessage(envelope: Envelope): void;
  onInputMessage(port: EdgePort, message: InputEvent): void;
  onOutputFreed(port: EdgePort, bytes: number): void;
  onOutputAbandoned(port: EdgePort): void;
}
