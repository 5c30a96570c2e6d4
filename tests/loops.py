"""The tutorial's training loop, which `nn.closure` must agree with."""


def create_sample_closure(model, criterion, inputs, targets):
    parameters, gradParameters = model.getParameters()

    def feval(x):
        parameters[:] = x
        gradParameters.fill(0)
        loss = 0
        for input, target in zip(inputs, targets, strict=True):
            output = model.forward(input)
            loss += criterion.forward(output, target)
            model.backward(input, criterion.backward(output, target))
        gradParameters[:] /= len(inputs)
        return loss / len(inputs), gradParameters

    return feval
