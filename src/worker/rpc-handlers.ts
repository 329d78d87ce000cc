/** The methods that serve the RPC interface `Calls`. Each may return its result directly or as a promise. */
export type RpcHandlers<Calls> = {
  [Method in keyof Calls]: Calls[Method] extends (...args: infer Args) => infer Result
    ? (...args: Args) => Result | Promise<Result>
    : never;
};
