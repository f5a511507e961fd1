# The two instance profiles that aws.yaml names. Create them once:
#   aws cloudformation deploy --stack-name calfnet --template-file cluster/aws-roles.yaml \
#     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=YOUR-BUCKET
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles for the head and the workers of calfnet's Ray cluster

Parameters:
  Bucket: {Type: String, Description: The bucket of CALFNET_STORE}

Resources:
  StorePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns:
        - Ref: StorePolicy
        - arn:aws:iam::aws:policy/AmazonEC2ContainerRegistryReadOnly

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns:
        - Ref: StorePolicy
        - arn:aws:iam::aws:policy/AmazonEC2ContainerRegistryReadOnly
        - arn:aws:iam::aws:policy/AmazonEC2FullAccess # as in Ray's default role
      Policies:
        - PolicyName: start-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: iam:PassRole
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
              - Effect: Allow # EC2 looks up the machine image as the caller.
                Action: ssm:GetParameters
                Resource: arn:aws:ssm:*::parameter/aws/service/deeplearning/*

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: calfnet-worker, Roles: [{Ref: WorkerRole}]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: calfnet-head, Roles: [{Ref: HeadRole}]}
