"""Stands in for a Unity build: speaks its gRPC protocol, and observes (port, step, process id)."""

import os
import sys

import grpc
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_to_external_pb2_grpc import UnityToExternalProtoStub
from mlagents_envs.environment import UnityEnvironment


def message():
    made = UnityMessageProto()
    made.header.status = 200
    return made


def observation(port, steps):
    made = message()
    brain = made.unity_output.rl_initialization_output.brain_parameters.add(brain_name="Agent")
    brain.action_spec.num_discrete_actions = 1
    brain.action_spec.discrete_branch_sizes.append(2)
    agent = made.unity_output.rl_output.agentInfos["Agent"].value.add(id=1, reward=1.0)
    agent.observations.add(shape=[3], dimension_properties=[1]).float_data.data.extend([port, steps, os.getpid()])
    return made


def play(port):
    trainer = UnityToExternalProtoStub(grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]))
    hello = message()
    hello.unity_output.rl_initialization_output.communication_version = UnityEnvironment.API_VERSION
    hello.unity_output.rl_initialization_output.capabilities.baseRLCapabilities = True
    trainer.Exchange(hello, wait_for_ready=True)
    order, steps = trainer.Exchange(message()), 0
    while order.header.status == 200:
        steps = 0 if order.unity_input.rl_input.command == RESET else steps + 1
        order = trainer.Exchange(observation(port, steps))


if __name__ == "__main__":
    play(int(sys.argv[sys.argv.index("--mlagents-port") + 1]))
